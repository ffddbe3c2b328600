"""The state machine of tests/contract/test_state_machine.py."""
