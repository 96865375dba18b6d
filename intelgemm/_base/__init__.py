"""What every part uses: checks of arguments, reading and writing files, and progress bars."""
