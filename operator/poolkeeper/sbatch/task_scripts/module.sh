#!/bin/sh
# Stands in for Environment Modules, when the user has said that the programs are there without them.
printf 'poolkeeper: skipped: module %s\n' "$*" >&2
