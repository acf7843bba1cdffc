from posterity.cli.app import main

main()
