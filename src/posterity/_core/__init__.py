"""What every layer needs: errors, compiling, threads, memory and random streams."""
