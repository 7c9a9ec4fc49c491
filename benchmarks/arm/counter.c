/* A plugin for qemu-aarch64 7 or 8. At each getppid(), it prints how many instructions have run since the last. */
#include <inttypes.h>
#include <stdio.h>

/* Distributions do not ship qemu-plugin.h. */
enum { INLINE_ADD_U64 = 0, GETPPID = 173 };
size_t qemu_plugin_tb_n_insns(const void *block);
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*on_block)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void (*on_call)(uint64_t, unsigned, int64_t));

int qemu_plugin_version = 1;
static uint64_t instructions;

static void count_block(uint64_t plugin, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, INLINE_ADD_U64, &instructions, qemu_plugin_tb_n_insns(block));
}

static void report(uint64_t plugin, unsigned thread, int64_t number) {
    if (number != GETPPID) return;
    fprintf(stderr, "instructions %" PRIu64 "\n", instructions);
    instructions = 0;
}

int qemu_plugin_install(uint64_t plugin, const void *info, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, count_block);
    qemu_plugin_register_vcpu_syscall_cb(plugin, report);
    return 0;
}
