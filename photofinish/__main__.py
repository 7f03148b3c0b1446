import sys


def main() -> int:
    """Ctrl-C may come while the command line is still being imported."""
    try:
        from photofinish.cli import commands

        return commands.main()
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
