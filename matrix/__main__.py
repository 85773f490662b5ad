import sys

from matrix.config.files.paths import hide_working_folder

if __name__ == "__main__":
    hide_working_folder()
    from matrix.running.withdrawal import withdraw_typed_out

    withdraw_typed_out(sys.argv[1:])  # before the slow imports, during which it may be killed
    from matrix import cli, watching
    from matrix.running.interrupts import exit_code_of

    if watching.is_asked_for(sys.argv[1:]):
        sys.exit(exit_code_of(lambda: watching.keep_running(sys.argv[1:])))
    sys.exit(cli.main(sys.argv[1:]))
