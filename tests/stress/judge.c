/* The stress test's job. It marks its part of each GPU with locks that gpulock knows nothing of,
 * and reports an overlap if that part is not to be had.
 *
 *   judge run                  as the command of `gpulock run`
 *   judge hold REQUEST...      reserves for itself with `gpulock hold`
 *   judge submit REQUEST...    submits `judge run`, and waits for it with `gpulock wait`
 *   judge nest                 as a command that starts nested runs
 *   judge launch               as a command that leaves the work to a worker with no descriptors
 *   judge testify FILE STATUS...   as a submitted command that notes each start and end in FILE
 *
 * A GPU is twelve bytes of the file `marks`. They are POSIX locks, which a dying process loses
 * before its flocks, so no kill can fake an overlap.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PARTS = 12, OVERLAP = 9 };

static void tally(const char *file) {
    int fd = open(file, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (write(fd, ".", 1) != 1) abort();
    close(fd);
}

static void mark(int marks, int gpu, int parts) {
    char mine[PARTS] = {0};
    /* Shares that come and go can dodge one pass over the bytes. */
    for (int i = 0, passes = parts == PARTS ? 1 : 3; parts > 0 && i < passes * PARTS; i++) {
        struct flock byte = {.l_type = F_WRLCK, .l_start = gpu * PARTS + i % PARTS, .l_len = 1};
        if (!mine[i % PARTS] && fcntl(marks, F_SETLK, &byte) == 0) mine[i % PARTS] = 1, parts--;
    }
    if (parts > 0) tally("overlaps"), exit(OVERLAP);
}

/* Returns the descriptor that holds the marks. */
static int mark_gpus(void) {
    const char *share = getenv("GPULOCK_SHARE");
    int marks = open("marks", O_RDWR | O_CLOEXEC), parts = share ? (int)(atof(share) * PARTS + 0.5) : PARTS;
    char *ids = strdup(getenv("GPU_ASSIGNED_ID"));
    for (char *id; (id = strsep(&ids, ","));) mark(marks, atoi(id), parts);
    return marks;
}

static void work(void) {
    int marks = mark_gpus();
    tally("judged");
    usleep(atoi(getenv("WORK_MICROS")));
    close(marks);
}

/* The words are those of evidence.rs. `statuses` are for SIGTERM, for the first start, and for any later one. */
static void testify(const char *file, char **statuses) {
    /* SIGTERM is taken only during the work, so the status that we note is the one that we exit with. */
    sigset_t term;
    sigemptyset(&term), sigaddset(&term, SIGTERM), sigprocmask(SIG_BLOCK, &term, NULL);
    int evidence = open(file, O_RDWR | O_APPEND);
    struct flock whole = {.l_type = F_WRLCK};
    if (evidence < 0) abort();
    if (fcntl(evidence, F_SETLK, &whole) != 0) dprintf(evidence, "\n@ran-twice\n"), exit(OVERLAP);
    static char before[1 << 16];
    if (pread(evidence, before, sizeof before - 1, 0) < 0) abort();
    dprintf(evidence, "\n@started\n");
    const char *ids = getenv("GPU_ASSIGNED_ID");
    if (ids && *ids) mark_gpus();
    struct timespec length = {.tv_nsec = 1000 * atol(getenv("WORK_MICROS"))};
    int is_stopped = sigtimedwait(&term, NULL, &length) == SIGTERM;
    int status = atoi(statuses[is_stopped ? 0 : strstr(before, "@started") ? 2 : 1]);
    dprintf(evidence, "\n@%s %d\n", is_stopped ? "stopped" : "finished", status);
    _exit(status);
}

static void hold(char **request) {
    char line[512];
    int length = snprintf(line, sizeof line, "exec gpulock hold -q --pid %d", getpid());
    while (*request) length += snprintf(line + length, sizeof line - length, " %s", *request++);
    FILE *out = popen(line, "r");
    for (char name[64], value[256]; fgets(line, sizeof line, out);)
        if (sscanf(line, "export %63[^=]='%255[^']", name, value) == 2) setenv(name, value, 1);
    if (pclose(out) != 0) exit(0);
}

static void submit(char **request) {
    char line[512], id[32];
    int length = snprintf(line, sizeof line, "exec gpulock submit -q --log errors");
    while (*request) length += snprintf(line + length, sizeof line - length, " %s", *request++);
    snprintf(line + length, sizeof line - length, " judge run");
    FILE *out = popen(line, "r");
    int has_id = fscanf(out, "%31s", id) == 1, status;
    if (pclose(out) != 0 || !has_id) exit(0);
    if (fork() == 0) execlp("gpulock", "gpulock", "wait", "-q", id, NULL), abort();
    if (wait(&status) > 0 && status == 0) tally("waited");
    exit(0);
}

static void nest(void) {
    for (int i = 0; i < 3; i++) {
        if (fork() != 0) continue;
        /* As Python's subprocess does. */
        for (int fd = 3; i == 1 && fd < 400; fd++) close(fd);
        if (i == 2) execlp("gpulock", "gpulock", "run", "-q", "--share", "1/12", "judge", "run", NULL);
        execlp("gpulock", "gpulock", "run", "-q", "judge", "run", NULL);
        abort();
    }
    /* Half of the parents leave before their nested runs are done. */
    while (getpid() % 2 && wait(NULL) > 0) {}
}

/* As a launcher does: the worker is a detached grandchild, and the launcher exits or is killed at once. */
static void launch(void) {
    if (fork() == 0) {
        for (int fd = 3; fd < 400; fd++) close(fd);
        setsid();
        if (fork() == 0) execlp("judge", "judge", "run", NULL);
        _exit(0);
    }
    if (getpid() % 2) raise(SIGKILL);
    exit(0);
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "hold")) hold(argv + 2);
    if (!strcmp(argv[1], "submit")) submit(argv + 2);
    if (!strcmp(argv[1], "launch")) launch();
    if (!strcmp(argv[1], "testify")) testify(argv[2], argv + 3);
    work();
    if (!strcmp(argv[1], "nest")) nest();
    return 0;
}
