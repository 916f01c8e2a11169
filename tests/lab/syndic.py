"""A salt-syndic, which passes the jobs of an upper master on to a lower one's minions."""

from .daemons import Daemon, until


class Syndic(Daemon):
    script = "salt_syndic"

    def __init__(self, upper, lower):
        """*lower* must not have started yet. The syndic reads its configuration too."""
        lab = lower.lab
        name = f"syndic-of-{lower.id}"
        root = lab.root / name
        super().__init__(lab, name, "minion", {})
        self.upper = upper
        lower.configure(
            syndic_master=upper.host,
            syndic_master_port=upper.port,
            syndic_pidfile=str(root / "run/syndic.pid"),
            syndic_log_file=str(root / "logs/syndic.log"),
        )
        self.conf = lower.conf
        self._config_file = lower.conf / "minion"
        self.configure(
            id=name,
            conf_file=str(self._config_file),
            root_dir=str(root),
            pki_dir="pki",
            sock_dir="run",
            master=upper.host,
            publish_port=upper.config["publish_port"],
            acceptance_wait_time=0.5,
        )
        for folder in ("run", "logs"):
            (root / folder).mkdir(parents=True)
        lab.lend_key(root / "pki", "minion")
        lab.daemons.append(self)

    def ready(self, minion):
        """Wait until the upper master hears from *minion*, which belongs to the lower one."""
        pings = []

        def answered():
            self._running()
            pings.append(minion.via(self.upper).begin("test.ping"))
            return any(ping.done() for ping in pings)

        until(answered, f"{minion.id} to answer through {self.id}", seconds=60, every=1)
        return self
