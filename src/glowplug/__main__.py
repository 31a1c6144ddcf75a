from glowplug.cli import main

main()
