"""Keep a network within a limit on its memory."""
