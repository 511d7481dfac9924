"""`keep_connected`: what hangs together with the subject stays, and detached clumps go."""
