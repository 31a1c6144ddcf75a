"""The instruments: benchmark, self-check, inspection and tuner."""
