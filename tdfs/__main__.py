from tdfs.cli import main

main()
