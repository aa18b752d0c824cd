from fusions.cli import main

main()
