# This machine. It needs no settings.
{}
