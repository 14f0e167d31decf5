from gds_store.cli import main

main()
