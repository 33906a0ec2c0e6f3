"""The model of *Long-History User Transformers for Real-Time Ad Ranking*, in plain fp32. Start at `model.py`.

Tensor names end in their shape: E events, T tokens, Q queries, K keys, V views, B banners, N counter keys,
I input width, D width, O output width, H heads, C channels of a head, W tower width, F factors.
"""

from longhist.model.network.model import Model

__all__ = ["Model"]
