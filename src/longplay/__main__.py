from longplay.cli.app import main

main()
