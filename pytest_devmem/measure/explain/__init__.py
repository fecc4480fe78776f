"""Says why a figure is so high: leaks and their holders, cycles, and running out of memory."""
