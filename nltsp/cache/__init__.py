"""Results that take long to work out, kept from run to run. Any of them can be made again."""
