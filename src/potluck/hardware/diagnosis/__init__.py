"""Pure rules from a machine's facts to findings, for `potluck doctor` and for `Run`. Nothing here imports torch."""
