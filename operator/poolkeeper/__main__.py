from poolkeeper.cli.main import main

main(prog_name="poolkeeper")
