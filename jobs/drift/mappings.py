"""What a source's new mapping does to the versions that were trained under its old one."""

from longhist.jobs.config import Config
from longhist.jobs.drift.profile import Profile, mappings_of
from longhist.jobs.warehouse import Warehouse


def mapping_warnings(config: Config, warehouse: Warehouse) -> list[str]:
    warnings = []
    for version in warehouse.rollout.state().served:
        profile = Profile.read(warehouse, version)
        for source, now in mappings_of(config).items():
            then = profile.mappings.get(source, now) if profile else now
            if changes := [
                f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
                for key in sorted(then.keys() | now.keys())
                if then.get(key) != now.get(key)
            ]:
                warnings.append(
                    f"Served model {version} was trained under another mapping of source {source}: "
                    f"{'; '.join(changes)}. Events that are read under the new one go into its vectors, and where "
                    "their values differ its scores shift. Backfill all days, then train and promote a new version."
                )
    return warnings
