"""python -m legato."""

from legato.cli.main import main

main()
