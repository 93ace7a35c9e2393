"""`report.html`: one page about a run, which needs nothing else to be shown."""
