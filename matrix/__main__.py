import sys

from matrix.paths import hide_working_folder

if __name__ == "__main__":
    hide_working_folder()
    from matrix.cli import main

    sys.exit(main(sys.argv[1:]))
