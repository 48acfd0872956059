from lora_kit.cli.app import main

main()
