"""What there is to be interested in: topics, and each topic's queries, pages and ads."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TOPICS = {
    "cycling": "bicycle helmet saddle pedals tyres gears panniers handlebar",
    "cooking": "skillet recipe knife oven blender spices casserole wok",
    "travel": "flights hotel luggage cruise visa hostel tour resort",
    "gardening": "seeds compost mower greenhouse hose roses shears lawn",
    "phones": "smartphone charger earbuds case screen battery tariff sim",
    "cars": "sedan hatchback brakes engine dashcam leasing garage wipers",
    "pets": "puppy kitten aquarium leash kibble vet litter kennel",
    "fitness": "dumbbells treadmill yoga protein gym trainers pilates kettlebell",
    "parenting": "stroller nappies crib toys nursery formula babysitter highchair",
    "money": "mortgage loan savings pension credit broker insurance tax",
    "gaming": "console controller headset joystick arcade esports rpg keyboard",
    "fashion": "dress jeans jacket boots handbag scarf sneakers blazer",
    "furniture": "sofa wardrobe mattress desk shelves lamp armchair rug",
    "music": "guitar piano vinyl concert drums amplifier violin ukulele",
    "books": "novel paperback ebook thriller poetry biography audiobook comics",
    "beauty": "lipstick perfume shampoo serum mascara manicure sunscreen salon",
    "renovation": "drill paint tiles plumber ladder flooring plaster wallpaper",
    "camping": "tent backpack stove hammock compass lantern canoe trail",
    "photography": "camera lens tripod flash drone prints darkroom portrait",
    "health": "vitamins dentist pharmacy glasses clinic physio allergy massage",
    "learning": "course tutor degree spanish coding exam textbook workshop",
    "property": "apartment rent cottage realtor studio movers villa landlord",
    "coffee": "espresso grinder café beans latte kettle barista teapot",
    "fishing": "rod reel bait lures waders trout boat tackle",
}
# By price tier, from low to high.
ADJECTIVES = (("cheap", "used", "discount"), ("best", "new", "popular"), ("premium", "luxury", "professional"))
ENDINGS = {
    "query": ("", "", "", "near me", "reviews", "price", "online"),
    "page": ("guide", "compared", "forum", "explained", "tips"),
    "ad": ("sale", "free delivery", "order today", "official shop", "in stock"),
}
ITEMS_PER_TOPIC = {"query": 300, "page": 200, "ad": 60}
TIERS = len(ADJECTIVES)


@dataclass(frozen=True)
class Inventory:
    """Queries, pages and ads in one list. Within a kind and a topic, the first are the most popular."""

    first: dict[str, int]
    item_id: pa.Array
    text: pa.Array
    features: pa.Array
    topic: NDArray[np.int64]
    tier: NDArray[np.int64]
    appeal: NDArray[np.float64]

    @classmethod
    def invent(cls, rng: np.random.Generator) -> Self:
        first: dict[str, int] = {}
        items: list[tuple[str | None, str, str | None, int, int]] = []
        for kind, count in ITEMS_PER_TOPIC.items():
            first[kind], endings = len(items), ENDINGS[kind]
            for topic, nouns in enumerate(map(str.split, TOPICS.values())):
                for tier, adjective, one, other, ending in rng.integers(0, 840, (count, 5)).tolist():
                    tier %= TIERS
                    words = dict.fromkeys([nouns[one % len(nouns)], nouns[other % len(nouns)]])
                    text = " ".join([ADJECTIVES[tier][adjective % 3], *words, endings[ending % len(endings)]]).strip()
                    item_id = None if kind == "query" else f"{kind}{len(items) - first[kind]}"
                    items.append((item_id, text, f"price={tier + 1}" if kind == "ad" else None, topic, tier))
        ids, texts, features, topics, tiers = zip(*items, strict=True)
        appeal = rng.normal(0, 0.35, len(items))
        return cls(first, pa.array(ids), pa.array(texts), pa.array(features), np.array(topics), np.array(tiers), appeal)

    def draw(
        self, rng: np.random.Generator, kind: str, topic: NDArray[np.int64], tier: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        """An item of each topic, by Zipf's law. Given a `tier`, the second of two draws stands in for a mismatch."""
        count = ITEMS_PER_TOPIC[kind]
        ranks = ((count + 1.0) ** rng.random((2, len(topic)))).astype(np.int64) - 1
        one, other = self.first[kind] + topic * count + ranks
        return np.asarray(one if tier is None else np.where(self.tier[one] == tier, one, other))
