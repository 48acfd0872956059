import lora_kit


def test_the_contract_is_kept():
    assert lora_kit.check_backbone("released")
