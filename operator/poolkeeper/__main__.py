"""Runs the command line for `python -m poolkeeper`."""

from poolkeeper.cli.main import main

main(prog_name="poolkeeper")
