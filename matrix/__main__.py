import sys

from matrix.config.paths import hide_working_folder

if __name__ == "__main__":
    hide_working_folder()
    from matrix.cli import main

    sys.exit(main(sys.argv[1:]))
