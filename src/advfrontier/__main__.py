from advfrontier.cli.app import main

main()
