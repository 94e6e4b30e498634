# What every container has in common. The other files extend it.
services:
  confined:
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      core: 0  # A core dump would hold keys and subjects' data.
    restart: unless-stopped
    stop_grace_period: 30s
    logging:
      driver: local  # It rotates its files.
