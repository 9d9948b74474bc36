"""A thin file for each command. None imports torch until its command needs it."""
