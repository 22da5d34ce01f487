#include "bench/delay_line.h"

#include "tests/support/hosts.h"

#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MOST_HOSTS = 16, HELD_FRAMES = 1024, FRAME_BYTES = 1 << 17 };

/* As tests/hosts.sh sets it. */
static const unsigned char first_host[ETH_ALEN] = {2, 0, 0, 0, 0, 1};

typedef struct frame {
  double due;
  int to;
  size_t bytes;
  unsigned char data[FRAME_BYTES];
} frame;

/* Sockets come in pairs: an even one faces a host, and the next one the bridge. */
static struct pollfd sockets[2 * MOST_HOSTS];
static size_t socket_count;
static frame held[HELD_FRAMES];
static size_t taken, released;
static _Atomic double delay;

void set_delay(double seconds) {
  delay = seconds;
}

/* Each frame is held once: as it leaves its host, or, from the first host, as it arrives. */
static void take_frame(size_t from) {
  frame *next = &held[taken % HELD_FRAMES];
  ssize_t bytes = recv(sockets[from].fd, next->data, FRAME_BYTES, 0);
  if (bytes <= 0) return;
  const unsigned char *source = next->data + sizeof(struct virtio_net_hdr) + ETH_ALEN;
  next->due = lk_seconds() + delay;
  next->to = sockets[from ^ 1].fd;
  next->bytes = (size_t)bytes;
  if (from % 2 == 1 && memcmp(source, first_host, ETH_ALEN) != 0) {
    send(next->to, next->data, next->bytes, 0);
  } else if (taken - released < HELD_FRAMES - 1) {
    taken++;
  }
}

_Noreturn static void *relay(void *unused) {
  for (;;) {
    poll(sockets, socket_count, released < taken ? 1 : -1);
    for (size_t i = 0; i < socket_count; i++)
      if (sockets[i].revents) take_frame(i);
    for (; released < taken && held[released % HELD_FRAMES].due <= lk_seconds(); released++) {
      const frame *oldest = &held[released % HELD_FRAMES];
      send(oldest->to, oldest->data, oldest->bytes, 0);
    }
  }
}

/* The virtio header keeps a frame's unfinished checksum and segmentation with it. */
static void listen_on(const char *link) {
  run_command(test_text("ip link set %s nomaster arp off up", link));
  const int yes = 1;
  int tap = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
  struct sockaddr_ll address = {AF_PACKET, htons(ETH_P_ALL), (int)if_nametoindex(link)};
  expect(tap >= 0 && setsockopt(tap, SOL_PACKET, PACKET_VNET_HDR, &yes, sizeof yes) == 0 &&
             bind(tap, (const struct sockaddr *)&address, sizeof address) == 0,
         "cannot listen on %s", link);
  sockets[socket_count++] = (struct pollfd){tap, POLLIN};
}

void start_delay_line(int hosts) {
  expect(hosts <= MOST_HOSTS, "there are too many hosts");
  for (int host = 2; host <= hosts; host++) {
    run_command(test_text("ip link add relay%d type veth peer name inner%d", host, host));
    run_command(test_text("ip link set inner%d master switch up", host));
    listen_on(test_text("port%d", host));
    listen_on(test_text("relay%d", host));
  }
  pthread_t thread;
  expect(pthread_create(&thread, NULL, relay, NULL) == 0, "cannot start the relay");
}
