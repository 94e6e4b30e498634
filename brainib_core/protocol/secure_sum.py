"""Pairwise masks that cancel in the sum over a whole roster (Bonawitz et al. 2017, without dropout recovery).

Each pair of sites derives one stream from their X25519 secret. One adds it and the other subtracts it, modulo
2^64. Nobody can recover a missing site's masks, so a sum needs every site and takes one exchange.
"""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from brainib_core.protocol.identity import Card
from brainib_core.protocol.requests import REPLY_DTYPE

CHECK_WORDS = 1
"""A masked reply ends in a masked zero. If these do not add up to zero, the masks did not cancel."""

_BLOCK_WORDS = 8_192  # All the streams pass over one block while it is in the cache.


class Masks:
    """One site's masks for one roster."""

    def __init__(self, key: X25519PrivateKey, roster: Sequence[Card]) -> None:
        own = key.public_key().public_bytes_raw()
        peers = {bytes.fromhex(card.agreement_key) for card in roster} - {own}
        self._pairs = [
            (key.exchange(X25519PublicKey.from_public_bytes(peer)), min(own, peer) + max(own, peer), own < peer)
            for peer in peers
        ]

    def apply(self, vector: bytes, context: bytes) -> bytes:
        """Mask a fixed-point vector. Every site must give the same ``context``, and never give it again."""
        words = np.concatenate([np.frombuffer(vector, REPLY_DTYPE), np.zeros(CHECK_WORDS, REPLY_DTYPE)])
        streams = []
        for secret, pair, adds in self._pairs:
            key = HKDF(SHA256(), 32, salt=pair, info=context).derive(secret)
            # The key serves this one stream, so the nonce can be zero.
            cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
            streams.append((cipher, np.add if adds else np.subtract))
        for start in range(0, len(words), _BLOCK_WORDS):
            block = words[start : start + _BLOCK_WORDS]
            zeros = bytes(block.nbytes)
            for cipher, combine in streams:
                combine(block, np.frombuffer(cipher.update(zeros), REPLY_DTYPE), out=block)
        return words.tobytes()
