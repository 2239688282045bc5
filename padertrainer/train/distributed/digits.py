"""Numbers as small digits, whose sums over the ranks are exact in a float32 message."""

from collections.abc import Sequence

_BITS = 64  # on each side of the point


class Digits:
    def __init__(self, ranks: int) -> None:
        width = 24 - (ranks - 1).bit_length()  # float32 holds whole numbers up to 2**24
        self._shifts, self._mask = range(0, 2 * _BITS, width), 2**width - 1

    def __len__(self) -> int:
        return len(self._shifts)

    @staticmethod
    def fits(number: float) -> bool:
        return 0 <= number < 2**_BITS

    def split(self, numbers: Sequence[float]) -> list[int]:
        scaled = [int(number * 2**_BITS) for number in numbers]
        return [x >> shift & self._mask for x in scaled for shift in self._shifts]

    def join(self, sums: Sequence[float]) -> list[float]:
        numbers = []
        for start in range(0, len(sums), len(self)):
            scaled = sum(
                int(x) << shift for x, shift in zip(sums[start:], self._shifts, strict=False)
            )
            numbers.append(scaled / 2**_BITS if scaled % 2**_BITS else scaled >> _BITS)
        return numbers
