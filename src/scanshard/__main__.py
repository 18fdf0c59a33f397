from scanshard.cli import main

main()
