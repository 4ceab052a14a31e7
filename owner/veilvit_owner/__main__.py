from veilvit_shared.terminal import run_command


def main() -> None:
    run_command("owner")


if __name__ == "__main__":
    main()
