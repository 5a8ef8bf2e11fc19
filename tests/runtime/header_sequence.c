// Usage: MODEL WORD... A word is tokens with commas between, or -N to keep only N tokens.
// It writes the logits of each step to stdout, and each error to stderr.
#include <qcompile.h>

int main(int count, char** words) {
  qcm_model* model = qcm_load(words[1], 2);
  qcm_sequence* sequence = model ? qcm_sequence_new(model) : NULL;
  if (!sequence) return puts(qcm_error()), qcm_free(model), 1;
  for (int at = 2; at < count; at++) {
    int64_t tokens[1024], length = 0;
    qcm_tensor logits;
    for (char* word = strtok(words[at], ","); word; word = strtok(NULL, ",")) tokens[length++] = atoi(word);
    if (*words[at] == '-' ? qcm_sequence_reset(sequence, -*tokens) : qcm_step(sequence, tokens, length, &logits))
      fprintf(stderr, "%s\n", qcm_error());
    else if (*words[at] != '-') fwrite(logits.data, 1, qcm_bytes(&logits), stdout), free(logits.data);
  }
  qcm_sequence_free(sequence), qcm_free(model);
}
