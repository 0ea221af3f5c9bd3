"""A worker notices a seed of `random` or `numpy.random`, and makes the generator random again.

Copying a generator's state takes longer than a trivial call. So two words of that state are read in
place. They change with any seed or `setstate`, and otherwise only once in 624 draws.
"""

import ctypes
import os
import random
from typing import Any

_SKIPPED_BYTES = 8  # The state may follow a counter, and its first word is the same for any seed.
_SEED_BYTES = 32


class PythonGenerator:
    def __init__(self) -> None:
        self.get_state, self.set_state = random.getstate, random.setstate
        address = id(vars(random)["_inst"]) + object.__basicsize__
        self._words = ctypes.c_uint64.from_address(address + _SKIPPED_BYTES)
        self.renew()

    def may_be_seeded(self) -> bool:
        return self._words.value != self._renewed

    def renew(self) -> None:
        random.seed(int.from_bytes(os.urandom(_SEED_BYTES)))
        random.random()  # The first draw changes every word.
        self._renewed: int = self._words.value


class NumpyGenerator:
    def __init__(self, module: Any) -> None:
        self._generator = generator = module.mtrand._rand
        self._bits = module.MT19937(0)
        self._words = ctypes.c_uint64.from_address(self._bits.ctypes.state_address + _SKIPPED_BYTES)
        self.get_state = lambda: (generator._bit_generator, generator.get_state(legacy=False))
        self.renew()

    def set_state(self, saved: tuple[Any, Any]) -> None:
        self._generator.__init__(saved[0])
        self._generator.set_state(saved[1])

    def may_be_seeded(self) -> bool:
        is_replaced = self._generator._bit_generator is not self._bits
        return is_replaced or self._words.value != self._renewed

    def renew(self) -> None:
        self._generator.__init__(self._bits)
        self._generator.seed(memoryview(os.urandom(_SEED_BYTES)).cast("I"))
        self._generator.random_sample()
        self._renewed: int = self._words.value
