import logging

from nltsp.terminal import WarningPrinter, console


def test_a_warning_is_not_repeated_in_a_row(capsys):
    printer = WarningPrinter(console(stderr=True))
    for message in "aaba":
        printer.handle(logging.makeLogRecord({"msg": message}))
    assert capsys.readouterr().err.split()[1::2] == ["a", "b", "a"]
