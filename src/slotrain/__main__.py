from slotrain.trainer.cli.main import main

main()
