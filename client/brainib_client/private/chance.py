"""A site's secret draws. Each is named by its purpose, so a restart repeats it and none depends on another."""

import hmac

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from brainib_core.protocol.identity import digest_of


class Chance:
    """Draws that nobody can predict without ``secret``."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def whole(self, *purpose: str | int) -> int:
        """Draw 63 bits."""
        return int.from_bytes(self._key(*purpose)[:8]) >> 1

    def happens(self, probability: float, *purpose: str | int) -> bool:
        """Toss a weighted coin."""
        return self.whole(*purpose) < probability * 2**63

    def normal(self, size: int, *purpose: str | int) -> NDArray[np.float64]:
        """Draw standard normal values from ChaCha20. NumPy's generators can be predicted from their output."""
        from scipy.special import ndtri

        stream = Cipher(algorithms.ChaCha20(self._key(*purpose), bytes(16)), None).encryptor().update(bytes(8 * size))
        words = np.frombuffer(stream, "<u8")
        # One bit is the sign and 63 the size, so the tails reach 9 standard deviations.
        return np.asarray(ndtri(((words >> 1) + 0.5) * 2.0**-64) * np.where(words & 1, 1, -1))

    def _key(self, *purpose: str | int) -> bytes:
        return hmac.digest(self._secret, digest_of("chance", *purpose), "sha256")
