from spamcli.cli.main import run

run()
