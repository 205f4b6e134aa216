from whyhang.cli.main import main

main()
