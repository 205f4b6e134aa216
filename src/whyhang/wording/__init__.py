"""Every sentence and remedy of a diagnosis."""
