from gds_store.cli import run

run()
