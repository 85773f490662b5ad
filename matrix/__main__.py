import sys

from matrix.config.files.paths import hide_working_folder

if __name__ == "__main__":
    hide_working_folder()
    from matrix.running.withdrawal import withdraw_typed_out

    withdraw_typed_out(sys.argv[1:])  # before the slow imports, during which it may be killed
    from matrix.cli import main

    sys.exit(main(sys.argv[1:]))
