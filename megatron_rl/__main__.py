from megatron_rl.cli import main

main()
