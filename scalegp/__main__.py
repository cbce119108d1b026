"""`python -m scalegp` runs the command."""

from scalegp._cli.commands import app

if __name__ == "__main__":
    app(prog_name="scalegp")
