"""What a person sees of a run: the terminal's summary, and `report.html`."""
