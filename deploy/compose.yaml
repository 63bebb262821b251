# A pilot federation on one machine: a broker and two nodes, for a researcher on the host. See docs/deployment.md.
name: fedmq

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

x-hardened: &hardened
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-node: &node
  <<: *hardened
  image: fedmq
  depends_on:
    broker: {condition: service_healthy}

x-console: &console
  <<: *node
  command: [node, console, --host, 0.0.0.0, --folder, /data]
  healthcheck: {disable: true}

services:
  setup:
    image: fedmq
    build: {<<: *build, target: node}
    user: root
    network_mode: none
    healthcheck: {disable: true}
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /members/federation/federation.json || fedmq federation init /members/federation --broker localhost:5671
        # The host finds the broker at the first address, and the nodes at the second.
        fedmq federation move /members/federation --broker localhost:5671,broker:5671 >/dev/null
        for member in node:lyon node:nice researcher:ann; do
          home=/members/$${member#*:}
          test -e $$home/member.json || fedmq federation add /members/federation --$${member%:*} $${member#*:} --home $$home
          fedmq join /members/federation/moved.json --home $$home
        done
        chown -R 10001:10001 /members/* /var/lib/fedmq-state
    volumes:
      - federation:/members/federation
      - federation-state:/var/lib/fedmq-state
      - lyon:/members/lyon
      - nice:/members/nice
      - ann:/members/ann

  broker:
    <<: *hardened
    image: fedmq-broker
    build: {<<: *build, target: broker}
    ports: ["127.0.0.1:5671:5671"]
    volumes: ["federation:/var/lib/fedmq", "federation-state:/var/lib/fedmq-state"]
    depends_on:
      setup: {condition: service_completed_successfully}

  lyon:
    <<: *node
    volumes: ["lyon:/var/lib/fedmq", "lyon-state:/var/lib/fedmq-state", "./data/lyon:/data:ro"]

  nice:
    <<: *node
    volumes: ["nice:/var/lib/fedmq", "nice-state:/var/lib/fedmq-state", "./data/nice:/data:ro"]

  lyon-console:
    <<: *console
    ports: ["127.0.0.1:8750:8750"]
    volumes: ["lyon:/var/lib/fedmq", "./data/lyon:/data:ro"]

  nice-console:
    <<: *console
    command: [node, console, --host, 0.0.0.0, --port, "8751", --folder, /data]
    ports: ["127.0.0.1:8751:8751"]
    volumes: ["nice:/var/lib/fedmq", "./data/nice:/data:ro"]

# Never restore a volume whose name ends in -state: it is what a restored folder is compared with.
volumes:
  federation: {}
  federation-state: {}
  lyon: {}
  lyon-state: {}
  nice: {}
  nice-state: {}
  ann: {}
