"""The words of each kind of `Fact` that is no row in `knowledge`. `wording/catalogue.py` gathers them."""
