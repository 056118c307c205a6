/* For LD_PRELOAD: makes this kernel look like a less helpful one. Build it with one switch.
 *
 *     -DBEFORE_5_3        no pidfd_open and no close_range
 *     -DBEFORE_6_15       a pidfd does not give an exit status
 *     -DNO_NAMESPACES     unshare is forbidden
 *     -DALL_ON_NFS        every folder is on NFS
 *     -DNO_INHERITANCE    a program starts with only its standard streams open
 *     -DCLOCK_AHEAD       the time of day has jumped a day forward
 *     -DCLOCK_BEHIND      or a day back
 *     -DCLOCK_STEPS       it jumps a day forward once there is a file $HOME/stepped
 *     -DNO_TIMEOUTS       a poll that waits at all, waits until there is an event
 *     -DSUPERVISOR_DIES   a submitted job's supervisor is killed at its Nth flush, if there is a file $HOME/flush-N
 *     -DITS_PARENT_DIES   the process that has forked a supervisor is killed
 *     -DPARENT_IS_SLOW    waitpid does not return until there is a file $HOME/go
 *     -DPATH_IS_RACED     lstat of any tmp/work fails, as if another user had moved it away for that moment
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/vfs.h>
#ifdef NO_INHERITANCE
#include <unistd.h>
#endif

#ifdef BEFORE_5_3
/* The same on every architecture, and missing from older headers. */
enum { PIDFD_OPEN = 434, CLOSE_RANGE = 436 };

long syscall(long number, ...) {
    if (number == PIDFD_OPEN || number == CLOSE_RANGE) return errno = ENOSYS, -1;
    long a[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
#endif

#ifdef BEFORE_6_15
enum { PIDFD_IOCTLS = 0xFF };

int ioctl(int fd, unsigned long request, void *argument) {
    if ((request >> 8 & 0xFF) == PIDFD_IOCTLS) return errno = ENOTTY, -1;
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    return real(fd, request, argument);
}
#endif

#ifdef NO_NAMESPACES
int unshare(int flags) { return errno = EPERM, -1; }
#endif

#ifdef ALL_ON_NFS
enum { NFS = 0x6969 };
int fstatfs(int fd, struct statfs *out) { return memset(out, 0, sizeof *out), out->f_type = NFS, 0; }
int fstatfs64(int fd, struct statfs64 *out) { return memset(out, 0, sizeof *out), out->f_type = NFS, 0; }
#endif

#ifdef NO_INHERITANCE
__attribute__((constructor)) static void close_inherited(void) {
    for (int fd = 3; fd < 1024; fd++) close(fd);
}
#endif

#if defined CLOCK_AHEAD || defined CLOCK_BEHIND || defined CLOCK_STEPS
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
static int step(void) {
#if defined CLOCK_AHEAD
    return 86400;
#elif defined CLOCK_BEHIND
    return -86400;
#else
    char stepped[4096];
    snprintf(stepped, sizeof stepped, "%s/stepped", getenv("HOME"));
    return access(stepped, F_OK) == 0 ? 86400 : 0;
#endif
}
int clock_gettime(clockid_t clock, struct timespec *out) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, out);
    return out->tv_sec += clock == CLOCK_REALTIME ? step() : 0, result;
}
#endif

#ifdef NO_TIMEOUTS
#include <poll.h>
int poll(struct pollfd *fds, nfds_t count, int timeout) {
    int (*real)(struct pollfd *, nfds_t, int) = dlsym(RTLD_NEXT, "poll");
    return real(fds, count, timeout > 0 ? -1 : timeout);
}
#endif

#if defined SUPERVISOR_DIES || defined ITS_PARENT_DIES
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>
static int has_supervisors_name(void) {
    char name[16];
    return prctl(PR_GET_NAME, name) == 0 && !strcmp(name, "gpulock-submit");
}
#endif

#ifdef SUPERVISOR_DIES
int fsync(int fd) {
    static int count;
    char order[4096];
    if (!has_supervisors_name()) return 0;
    snprintf(order, sizeof order, "%s/flush-%d", getenv("HOME"), ++count);
    return access(order, F_OK) == 0 ? raise(SIGKILL) : 0;
}
int fdatasync(int fd) { return fsync(fd); }
#endif

#ifdef ITS_PARENT_DIES
pid_t fork(void) {
    /* The supervisor has the same name, but does not lead its session. */
    int forks_supervisor = has_supervisors_name() && getsid(0) == getpid();
    pid_t (*real)(void) = dlsym(RTLD_NEXT, "fork");
    pid_t child = real();
    if (forks_supervisor && child > 0) raise(SIGKILL);
    return child;
}
#endif

#ifdef PARENT_IS_SLOW
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
pid_t waitpid(pid_t child, int *status, int options) {
    char go[4096];
    snprintf(go, sizeof go, "%s/go", getenv("HOME"));
    while (access(go, F_OK) != 0) usleep(1000);
    pid_t (*real)(pid_t, int *, int) = dlsym(RTLD_NEXT, "waitpid");
    return real(child, status, options);
}
#endif

#ifdef PATH_IS_RACED
#include <fcntl.h>
int statx(int folder, const char *path, int flags, unsigned mask, void *out) {
    if (path && flags & AT_SYMLINK_NOFOLLOW && strstr(path, "/tmp/work")) return errno = ENOENT, -1;
    int (*real)(int, const char *, int, unsigned, void *) = dlsym(RTLD_NEXT, "statx");
    return real(folder, path, flags, mask, out);
}
#endif
